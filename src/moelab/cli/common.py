"""What several commands read or print alike."""

import json
from typing import Annotated, Any

import typer

Profile = Annotated[str, typer.Option(help="auto, smoke, cpu or gpu: sets the sizes and the device.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N, in place of the profile's.")]
TextField = Annotated[str, typer.Option(help="The corpus's key or column that holds the text.")]


def pairs(help: str, *flags: str) -> Any:
    return typer.Option(*flags, help=f"{help} May be repeated.", metavar="NAME=VALUE")


def parse(given: list[str] | None) -> dict[str, Any]:
    """Values are JSON, inf, Python's True, False and None, or else text."""
    words, parsed = {"inf": float("inf"), "True": True, "False": False, "None": None}, {}
    for pair in given or []:
        name, equals, text = pair.partition("=")
        if not equals:
            raise ValueError(f"expected NAME=VALUE, got {pair!r}")
        try:
            value = json.loads(text)
        except ValueError:
            value = words.get(text, text)
        parsed[name.replace("-", "_")] = value
    return parsed


def show(facts: dict[str, Any]) -> None:
    for name, value in facts.items():
        print(f"{name:<19}{f'{value:.4f}' if isinstance(value, float) else value}")
