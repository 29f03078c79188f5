#!/bin/sh
# Redraws the figures of docs/classic-methods.md and prints its numbers. Run it from the repository's root.
# The argument is a folder with the four data files that the page describes.
set -eu
data=$1
run() {
    name=$1
    shift
    echo "== $name $*"
    python "examples/classic/$name.py" --output docs/images "$@"
}
for name in perceptron backpropagation decay_sweep regularisers stopped_training learning_rates bias_variance narx \
    recurrent barron; do
    run "$name"
done
run weight_decay --data "$data/esl_mixture.npz"
run narx --data "$data/gas_furnace.csv.gz" --target co2 --inputs gas_rate --rows 200 --test-fraction 0.25
run narx --data "$data/vic_elec.csv.gz" --target demand --inputs temperature
run narx --data "$data/eustockmarkets.csv.gz" --target DAX --inputs FTSE --log-returns
rm docs/images/narx-forecast.csv
