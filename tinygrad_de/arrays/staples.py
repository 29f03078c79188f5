"""The array functions that few programs need. `td` loads them all when one is first used."""

from tinygrad_de.arrays import arranging, missing, numerical, segments, sets, statistics

FUNCTIONS = {
    name: getattr(module, name)
    for module in (arranging, missing, numerical, segments, sets, statistics)
    for name in module.__all__
}
