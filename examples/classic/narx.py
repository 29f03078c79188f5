"""NARX: forecast a series from its own past and that of outside series, against naive and linear forecasts.

The split is by time. Scaling and stopping use only the earlier part. One-step forecasts see the true past;
free-running ones see their own forecasts, and the true outside series.

Then the best of the forecasts is fitted to all rows, run beyond the last, and saved as a CSV file. To use the inputs
there, add rows that give their future and leave the target empty.

    python narx.py --data sales.csv --target sales --inputs price
"""

import lesson
import numpy as np
import pandas as pd
import series_csv

import tinygrad_de as td
import tinygrad_de.nn.functional as F
from tinygrad_de import optim


def simulate(count=1500):
    """A saturating plant that responds to the square of its input, among other things."""
    generator = np.random.default_rng(0)
    u = np.convolve(generator.normal(size=count), np.ones(6) / np.sqrt(6), "same")
    y = np.zeros(count)
    for t in range(2, count):
        y[t] = 0.6 * y[t - 1] - 0.2 * y[t - 2] + np.tanh(2 * u[t - 1]) + 0.4 * u[t - 2] ** 2 + 0.1 * generator.normal()
    return pd.DataFrame({"y": y, "u": u}, pd.RangeIndex(1, count + 1, name="step"))


def linear(series, outside, lags):
    """Least squares, as a NARX model without hidden units."""
    model = td.training.NARX(series, outside, lags=lags, hidden=0)
    x, y = model.windows(series, outside)
    solution = np.linalg.lstsq(np.column_stack([x, np.ones(len(x))]), y)[0]
    model.network.linear.weight.assign(solution[:-1])
    model.network.linear.bias.assign(solution[-1])
    return model


def network(series, outside, lags, epochs):
    model = td.training.NARX(series, outside, lags=lags)
    x, y = model.windows(series, outside)
    training, validation = td.training.split((x, y), (0.8, 0.2), times=range(len(x)))
    optimizer = optim.Adam(model.parameters(), lr=0.01)
    schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    stopping = {"validation": validation, "patience": epochs}
    td.fit(model, training, F.mse_loss, optimizer, schedule=schedule, epochs=epochs, progress=False, **stopping)
    return model


def free_runs(model, series, outside, start, horizon):
    """Up to 20 forecasts of `horizon` steps, spread over the test part: the rows, and the forecasts for them."""
    firsts = np.unique(np.linspace(start, len(series) - horizon, 20).astype(int))
    runs = [model.free_run(series[:first], outside[: first + horizon], steps=horizon) for first in firsts]
    return firsts[:, None] + np.arange(horizon), np.array(runs)


def rmse(forecast, actual):
    return np.sqrt(np.mean((forecast - actual) ** 2))


def load(arguments):
    """The rows as they were read, the series and the outside series to work on, and the first row to test on."""
    if arguments.data is None and (arguments.target or arguments.inputs):
        raise ValueError("--target and --inputs name columns of a file. Pass --data")
    frame = (simulate() if arguments.data is None else series_csv.read(arguments)).iloc[: arguments.rows]
    table = frame.to_numpy()
    if arguments.log_returns:
        if (table <= 0).any():
            raise ValueError("--log-returns needs positive values")
        table = np.diff(np.log(table), axis=0)
    series = table[~np.isnan(table[:, 0]), 0]
    start = int(len(series) * (1 - arguments.test_fraction))
    if not arguments.lags + 10 <= start < len(series):
        raise ValueError(
            f"{len(series)} rows leave {start} to train on and {len(series) - start} to test. "
            f"{arguments.lags} lags need at least {arguments.lags + 10} and 1: lower --lags, or change --test-fraction"
        )
    return frame, series, table[:, 1:], start


def naive(series, arguments):
    """For each row, the forecast of the next if nothing changes: the last value again, or a return of zero."""
    return np.zeros_like(series) if arguments.log_returns else series


def forecast_beyond(frame, series, outside, start, epochs, arguments):
    """Save the forecast after the last row, by the method that runs free best on the test part."""
    future = len(outside) - len(series)
    if not future:
        outside = outside[:, :0]
    learners = {"linear": linear, "NARX": lambda *data: network(*data, epochs)}
    errors, horizon = {}, min(arguments.horizon, len(series) - start)
    td.manual_seed(0)
    for name, learn in learners.items():
        rows, runs = free_runs(learn(series[:start], outside[:start], arguments.lags), series, outside, start, horizon)
        errors[name] = np.nan_to_num(rmse(runs, series[rows]), nan=np.inf)
    errors["naive"] = rmse(naive(series, arguments)[rows[:, :1] - 1], series[rows])
    best, steps = min(errors, key=errors.get), future or arguments.horizon
    if best == "naive":
        values = np.full(steps, naive(series, arguments)[-1])
    else:
        model = learners[best](series, outside[: len(series)], arguments.lags)
        values = model.free_run(series, outside if future else None, steps=steps)
    if arguments.log_returns:
        values = frame.iloc[-1 - future, 0] * np.exp(values.cumsum())
    times = frame.index[-future:] if future else series_csv.following(frame.index, steps)
    path = arguments.output / "narx-forecast.csv"
    pd.Series(values, times, name=frame.columns[0]).to_csv(path, float_format="%.10g")
    basis = " without the inputs, whose future is not given" if frame.shape[1] > 1 and not future else ""
    print(f"The next {steps} steps, by the {best} model{basis} (free-running RMSE {errors[best]:.4g}): {path}")


def main(argv=None):
    parser = lesson.options(__doc__)
    series_csv.add_options(parser)
    parser.add_argument("--lags", type=lesson.positive, default=5)
    parser.add_argument("--horizon", type=lesson.positive, default=24, help="the steps of a free-running forecast")
    parser.add_argument("--rows", type=lesson.positive, help="use only this many rows")
    parser.add_argument("--test-fraction", type=float, default=0.3)
    parser.add_argument("--log-returns", action="store_true", help="forecast changes of the logarithm, as for prices")
    arguments = parser.parse_args(argv)
    try:
        frame, series, all_outside, start = load(arguments)
    except (OSError, ValueError) as error:
        parser.exit(2, f"{arguments.data or 'error'}: {error}\n")
    outside = all_outside[: len(series)]
    lags, horizon, actual = arguments.lags, min(arguments.horizon, len(series) - start), series[start:]
    epochs = 3 if arguments.quick else min(max(2_000_000 // start, 10), 1000)

    past = series[:start], outside[:start]
    models = {"linear": [linear(*past, lags)]}
    models["NARX"] = [network(*past, lags, epochs) for _ in lesson.seeded(arguments.seeds)]
    figure, (near, far) = lesson.panels(2, width=5.5)
    one_step, free = {}, {}
    for name, group in models.items():
        forecasts = [model.one_step(series, outside, start=start) for model in group]
        runs = [free_runs(model, series, outside, start, horizon) for model in group]
        one_step[name] = [rmse(forecast, actual) for forecast in forecasts]
        free[name] = [rmse(run, series[rows]) for rows, run in runs]
        rows = runs[-1][0]
        near.plot(np.arange(start, len(series))[:100], forecasts[-1][:100], label=name)
        far.plot(rows[0], runs[-1][1][0])
    last = np.roll(naive(series, arguments), 1)
    one_step["naive"], free["naive"] = [rmse(last[start:], actual)], [rmse(last[rows[:, :1]], series[rows])]
    if outside.size:
        one_step["linear, own lags"] = [rmse(linear(past[0], None, lags).one_step(series, start=start), actual)]

    digits = max(3 - int(np.floor(np.log10(one_step["naive"][0] or 1))), 0)
    print(f"RMSE on the last {len(actual)} of {len(series)} rows:")
    for name, errors in one_step.items():
        running = f", free-running for {horizon} steps {lesson.spread(free[name], digits)}" if name in free else ""
        print(f"{name:16} one step {lesson.spread(errors, digits)}{running}")
    if np.mean(one_step["NARX"]) > 0.98 * one_step["naive"][0]:
        print("No skill: the network is not even 2% better than the naive forecast.")
    elif np.mean(one_step["NARX"]) > 0.98 * one_step["linear"][0]:
        print("The linear model is as good or better: prefer it.")

    near.plot(np.arange(start, len(series))[:100], actual[:100], ".", color="black", label="actual")
    far.plot(rows[0], series[rows[0]], ".", color="black")
    near.set(title="one step ahead", xlabel="row")
    label = arguments.target or "simulated"
    near.set_ylabel(f"{label}, log return" if arguments.log_returns else label, parse_math=False)
    far.set(title="free-running", xlabel="row")
    near.legend()
    lesson.save(
        figure,
        arguments,
        "narx" + ("-" + "".join(filter(str.isalnum, arguments.target)).lower() if arguments.data else ""),
    )
    forecast_beyond(frame, series, all_outside, start, epochs, arguments)
    return one_step


if __name__ == "__main__":
    main()
