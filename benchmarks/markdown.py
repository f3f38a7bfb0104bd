"""Prints the tables of the prediction benchmarks."""

from collections.abc import Iterable


def print_table(rows: Iterable[list[str]]) -> None:
    """Print `rows`, of which the first is the header, as Markdown. Each row is printed as soon as it is computed."""
    for index, row in enumerate(rows):
        print("| " + " | ".join(row) + " |", flush=True)
        if not index:
            print("| " + " | ".join(["---"] * len(row)) + " |")
    print()
