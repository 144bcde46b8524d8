"""The last few tokens of a text, packed into one integer so that a mask turns them into a dictionary key."""

LENGTH = 16

_BITS = 21  # three tokens fit an int64
MAX_TOKENS = (1 << _BITS) - 1


def mask_of(*distances: int) -> int:
    """Selects the tokens at these distances from the end, where the newest is at 0."""
    return sum(MAX_TOKENS << (_BITS * distance) for distance in distances)


def suffix_mask(length: int) -> int:
    return mask_of(*range(length))


_WHOLE = suffix_mask(LENGTH)


def extended(context: int, token: int) -> int:
    # A token is stored plus one, so keys of different lengths differ and can share a dictionary.
    return ((context << _BITS) | (token + 1)) & _WHOLE
