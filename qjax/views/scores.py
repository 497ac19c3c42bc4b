"""What a display needs to know of scores: how to write them, which way is better, and the Pareto front."""

import pandas as pd

_SHARES = ("accuracy", "top-5", "agreement")
_HIGHER_IS_BETTER = dict.fromkeys((*_SHARES, "sqnr"), True) | dict.fromkeys(
    ("mse", "mae", "perplexity"), False
)


def is_share(metric: str | None) -> bool:
    return metric in _SHARES


def score_style(metric: str | None) -> str:
    """The format of a score: shares are written in per cent."""
    return ".2%" if is_share(metric) else ".4g"


def higher_is_better(rows: pd.DataFrame) -> bool:
    """For a user's own metric, the noisiest recipe is taken to be worse than float."""
    metric, measured = rows["metric"].iloc[0], rows.dropna(subset=["sqnr", "float"])
    if metric in _HIGHER_IS_BETTER or measured.empty:
        return _HIGHER_IS_BETTER.get(metric, True)
    noisiest = measured.loc[measured["sqnr"].idxmin()]
    return bool(noisiest["integer"] <= noisiest["float"])


def pareto_front(points: pd.DataFrame, higher: bool) -> pd.DataFrame:
    """The points that no other beats in both `bytes` and `score`, from the smallest."""
    ordered = points.sort_values(["bytes", "score"], ascending=[True, not higher], kind="stable")
    merit = ordered["score"] * (1.0 if higher else -1.0)
    return ordered[merit > merit.cummax().shift(fill_value=-float("inf"))]
