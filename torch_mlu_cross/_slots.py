"""The attributes that a class keeps outside `__dict__`, for code that must see all of an object's state."""

from types import MemberDescriptorType


def declared_slots(cls: type) -> dict[str, MemberDescriptorType]:
    """Those of its own `__slots__`, and not of its bases', by their names after any mangling."""
    members = vars(cls) if "__slots__" in vars(cls) else {}
    return {name: x for name, x in members.items() if isinstance(x, MemberDescriptorType)}
