"""Watching the calls that the library makes."""


def record_calls(patch, owner, name):
    """The list gets the arguments and the result of each call."""
    calls, original = [], getattr(owner, name)

    def recording(*arguments):
        calls.append((arguments, result := original(*arguments)))
        return result

    patch.setattr(owner, name, recording)
    return calls
