"""The order of a module's hooks."""

from torch.utils.hooks import RemovableHandle


def run_first(handle: RemovableHandle) -> RemovableHandle:
    """Has a hook that was just registered run before the older ones.

    torch's `prepend=True` leaves the table with two orders, between which the compiler of torch 2.11 gets lost.
    """
    table = handle.hooks_dict_ref()
    assert table is not None
    for number in [number for number in table if number != handle.id]:
        table[number] = table.pop(number)
    return handle
