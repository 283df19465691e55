"""Splits English into the Penn Treebank's tokens, as nltk.word_tokenize does, with no data files.

Vocabularies and checkpoints depend on the result, so it must stay the same in every release.
"""

import re

_OPENING_QUOTE = re.compile(r"""^"|(?<=[ (\[{<«“‘„`])(?:"|'')""")  # noqa: RUF001
_SEPARATE = re.compile(
    r"""(``?|''|--|\.{2,}|[:,](?!\d)|[;@#$%&?!*()\[\]{}<>«»“”‘’„\u2012-\u2015])"""  # noqa: RUF001
)
_CLOSERS = "])}>\"'»”’ "  # noqa: RUF001
# A word that ends in one full stop, where a sentence could end.
_STOP = re.compile(r"""(?<![^\s("`{\[,;:])([^\s("`{\[,;:]*)(?<!\.)\.(?=\s|[?!)";}\]*:@'({\[])""")
_NEXT = re.compile(r"\s*(\w*)")
_INITIALS = re.compile(r"(?:[a-z]\.)*[a-z]")
_NUMBER = re.compile(r"-?\.?\d[\d.-]*")
_ABBREVIATIONS = frozenset(
    {"mr", "mrs", "ms", "dr", "prof", "jr", "sr", "st", "ave", "ft", "vs", "co", "corp", "inc"}
    | {"ltd", "bros", "gen", "col", "lt", "maj", "sen", "rep", "calif", "fla", "wash", "jan"}
    | {"feb", "aug", "sep", "sept", "oct", "nov", "dec"}
)
_SENTENCE_STARTERS = frozenset(["The", "It", "He", "They", "There", "This", "In", "But", "Some"])
_LEADING_APOSTROPHE = re.compile(r"(?i)(?<!\w)'(?=\w)(?!(?:[smdtn]|re|ve|ll)\b)")
_CLITICS = (
    re.compile(r"(?<=[^' ])'(?= |$)"),
    re.compile(r"(?<=[^' ])'[sSmMdD](?= |$)"),
    re.compile(r"(?<=[^' ])(?:n't|N'T|'(?:ll|LL|re|RE|ve|VE))(?= |$)"),
)
_FUSED = re.compile(
    r"\b(can(?=not\b)|d(?='ye\b)|(?:gim|lem)(?=me\b)|gon(?=na\b)|got(?=ta\b)"
    r"|more(?='n\b)|wan(?=na(?: |$)))('?[a-z]+)"
)


def words(caption: str) -> list[str]:
    """In lower case."""
    text = caption.strip()
    body = text.rstrip(_CLOSERS)
    if body.endswith(".") and not body.endswith(".."):
        text = f"{body[:-1]} .{text[len(body) :]}"
    if "." in body[:-1]:
        text = _STOP.sub(_detach_stop, text)
    text = _OPENING_QUOTE.sub(" `` ", text).replace('"', " '' ")
    text = " ".join(" ".join(_SEPARATE.split(text)).split())
    if "'" in text:
        text = _LEADING_APOSTROPHE.sub("' ", text)
        for clitic in _CLITICS:
            text = clitic.sub(r" \g<0>", text)
    return _FUSED.sub(r" \1 \2 ", text.lower()).split()


def _detach_stop(match: re.Match[str]) -> str:
    word = match[1].lower()
    following = _NEXT.match(match.string, match.end())[1]  # type: ignore[index]
    if word.rpartition("-")[2] in _ABBREVIATIONS or _INITIALS.fullmatch(word):
        ends_sentence = following in _SENTENCE_STARTERS
    else:
        ends_sentence = not (_NUMBER.fullmatch(word) and following[:1].islower())
    return f"{match[1]} ." if ends_sentence else match[0]
