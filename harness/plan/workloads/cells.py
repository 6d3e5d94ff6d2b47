"""Numbers and switches, as people write them."""

import math
import re

from harness.errors import BadInput

PLAIN_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_SWITCHES = dict.fromkeys(("true", "yes", "y", "on", "1", "1.0"), True)
_SWITCHES |= dict.fromkeys(("false", "no", "n", "off", "0", "0.0"), False)


def switch(column: str, text: str) -> bool:
    if text.casefold() not in _SWITCHES:
        raise BadInput(f"{column} is {text!r}. Write true or false.")
    return _SWITCHES[text.casefold()]


def number(column: str, text: str, *, decimal_commas: bool, whole: bool = False) -> float:
    readings = readings_of(text, decimal_commas=decimal_commas)
    values = [int(value) for value in readings if value.is_integer()] if whole else readings
    if not values:
        raise BadInput(f"{column} is {text!r}, which is not a {'whole ' * whole}number.")
    if len(values) > 1:
        raise BadInput(f"{column} is {text!r}, which may be {values[0]:g} or {values[1]:g}. Write one of those.")
    return values[0]


def readings_of(text: str, *, decimal_commas: bool) -> list[float]:
    """Every number that `text` may stand for."""
    text = text.replace("−", "-")
    with_point = _reading(text, ".", ",")
    with_comma = _reading(text, ",", ".") if decimal_commas or with_point is None else None
    return sorted({value for value in (with_point, with_comma) if value is not None})


def _reading(text: str, decimal: str, group: str) -> float | None:
    integer, mark, fraction = text.partition(decimal)
    if not integer.isdecimal() and (grouped := re.fullmatch(r"[+-]?[1-9]\d{0,2}(\D)\d{3}(\1\d{3})*", integer)):
        separator = grouped[1]
        integer = integer.replace(separator, "") if separator in f"{group}'\u2019_" or separator.isspace() else integer
    plain = f"{integer}{'.' * len(mark)}{fraction}"
    if group in integer or not PLAIN_NUMBER.fullmatch(plain):
        return None
    return float(plain) if math.isfinite(float(plain)) else None
