"""Telling Lightning's classes apart in both of its namespaces."""


def is_a(value: object, *class_names: str) -> bool:
    """Return whether ``value`` is an instance of a class with one of these names, or of a subclass.

    ``lightning.pytorch`` and ``pytorch_lightning`` are two copies of every class, and ``isinstance`` would
    see only one of them.
    """
    return any(kind.__name__ in class_names for kind in type(value).__mro__)
