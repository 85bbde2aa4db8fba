"""A helper for fit_per_group.py. Ray tasks can import it because --py-files ships it."""

import statistics


def slope(points: list[list[int]]) -> float:
    days, amounts = zip(*points, strict=True)
    return statistics.linear_regression(days, amounts).slope
