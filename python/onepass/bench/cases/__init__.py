"""The cases, by id. To add an operation, subclass ``Case`` in a module here and list it below."""

from typing import Any

from onepass.bench.case import Case
from onepass.bench.cases import delta, ffn, gqa, masked, norm

CASES: dict[str, Case[Any]] = {
    case.id: case for case in (*delta.CASES, *norm.CASES, *ffn.CASES, *gqa.CASES, *masked.CASES)
}
