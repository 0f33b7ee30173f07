"""A metaclass that lets a `msgspec.Struct` have abstract methods."""

from abc import ABCMeta

import msgspec


class AbstractStructMeta(msgspec.StructMeta, ABCMeta):
    pass
