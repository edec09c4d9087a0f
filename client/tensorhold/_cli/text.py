"""Values as words. Whatever a name holds, it stays text."""


def visible(text: str) -> str:
    """With escapes in place of control codes, bidi marks and all else that does not print."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
