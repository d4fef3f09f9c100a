"""The assignment problem, exactly, by shortest augmenting paths (the Hungarian method)."""

import math


def best_matching(gains: list[list[int]]) -> list[int]:
    """For each column of the square `gains`, a row of its own, such that their gains have the largest sum."""
    size = len(gains)
    rows = [-1] * (size + 1)  # the last column holds the row that is being added
    row_prices, column_prices = [0.0] * size, [0.0] * (size + 1)
    for row in range(size):
        rows[size], column = row, size
        reached, waiting = [], list(range(size))
        distances, previous = [math.inf] * size, [size] * size
        while (last := rows[column]) >= 0:
            reached.append(column)
            for other in waiting:
                if (distance := -gains[last][other] - row_prices[last] - column_prices[other]) < distances[other]:
                    distances[other], previous[other] = distance, column
            column = min(waiting, key=lambda other: (distances[other], rows[other] >= 0))  # a free one ends the path
            step = distances[column]
            for other in reached:
                row_prices[rows[other]] += step
                column_prices[other] -= step
            for other in waiting:
                distances[other] -= step
            waiting.remove(column)
        while column != size:
            rows[column], column = rows[previous[column]], previous[column]
    return rows[:size]
