"""Lets Inductor drop the copy that ``onepass::writable`` makes, where nothing can tell."""

from collections.abc import Iterator

import torch
from torch._inductor.fx_passes.reinplace import InplaceableOp, inplaceable_ops
from torch._inductor.fx_utils import get_node_storage
from torch._inductor.lowering import register_lowering
from torch.fx import Node

_library = torch.library.Library("onepass", "FRAGMENT")


def _may_drop(copy: Node) -> bool:
    """Keep the copy of an input if the graph returns values that its last write would replace.

    Inductor checks all the rest.
    """
    if copy.all_input_nodes[0].op != "placeholder":
        return True
    returned = {get_node_storage(node) for node in copy.graph.output_node().all_input_nodes}
    return not any(
        get_node_storage(version) in returned
        and all(user.target is not torch.ops.aten.copy_.default for user in version.users)
        for version in _versions(copy)
    )


def _versions(first: Node) -> Iterator[Node]:
    """Yield the results of the writes that may follow one another in ``first``'s memory."""
    pending = [first]
    while pending:
        version = pending.pop()
        yield version
        for user in version.users:
            bases = user.kwargs.get("_all_bases")
            if isinstance(bases, list) and version in bases:  # Result 0 is the operator's own.
                pending += [item for item in user.users if item.args[1] == 1 + bases.index(version)]
            elif user.target in inplaceable_ops and user.args[0] is version:
                pending.append(user)


# This stands where a copy was dropped. It still looks like one to the later passes, which would not
# let an operator write to an alias of an input, and vanishes only when code is generated.
_library.define("uncopied(Tensor tensor) -> Tensor")
_library.impl("uncopied", torch.ops.onepass.writable.default, "Meta")
register_lowering(torch.ops.onepass.uncopied.default, type_promotion_kind=None)(
    lambda tensor: tensor
)
inplaceable_ops[torch.ops.onepass.writable.default] = InplaceableOp(
    torch.ops.onepass.uncopied.default, 0, _may_drop
)
