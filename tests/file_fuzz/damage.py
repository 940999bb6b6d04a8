"""Ways to damage bytes, text and JSON, whatever their format."""

import copy
import math
import re

INTEGERS = [0, 1, -1, 2, -2, 3, 7, 64, 65, 255, 2**16, 2**31 - 1, -(2**31), 2**32, 2**40, 2**62, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -1.0, 0.5, 1e-320, 1e30, 1e308, math.inf, -math.inf, math.nan]
STRINGS = ["", " ", "x", "0", "-1", "a b", "é", "\0", "\n", "..", "class", "9" * 30, "n" * 5000]
_JSON_VALUES = [None, True, False, [], {}, [[]], [None], [1] * 100, "\ud800", 2**64, 10**400, *FLOATS, *STRINGS]
_TOKEN = re.compile(r'"[^"\n]*"|%[\w.]+|\d+\.\d+|\w+|\s+|.')


def damaged_bytes(random, content, start=0, end=None):
    """`content` cut, flipped or spliced somewhere from `start` to `end`."""
    data = bytearray(content)
    for _ in range(random.choice([1, 1, 1, 2, 5])):
        if (stop := min(end or len(data), len(data))) <= start:
            break
        at, other, size = random.randrange(start, stop), random.randrange(start, stop), random.choice([1, 2, 4, 8, 40])
        match random.randrange(9):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + size]
            case 2:
                data[at:at] = data[other : other + size]
            case 3:
                data[at : at + size] = data[other : other + size]
            case 4:
                data[at : at + size] = random.choice([b"\0", b"\xff"]) * size
            case 5:
                data[at] = random.randrange(256)
            case _:
                data[at] ^= 1 << random.randrange(8)
    return bytes(data)


def other_integer(random, number):
    return random.choice(INTEGERS) if random.random() < 0.6 else number + random.choice([-2, -1, 1, 1, 2, number])


def damaged_text(random, text, words):
    """`text` with a token or two dropped, repeated or replaced, most often by one of the same kind."""
    tokens = _TOKEN.findall(text)
    for _ in range(random.choice([1, 1, 1, 2, 3])):
        numbers = [at for at, token in enumerate(tokens) if token.isdigit() and token.isascii() and len(token) < 99]
        at, choice = random.randrange(len(tokens)), random.random()
        if choice < 0.45 and numbers:
            at = random.choice(numbers)
            tokens[at] = random.choice(words) if choice < 0.05 else str(other_integer(random, int(tokens[at])))
        elif choice < 0.75:
            at = random.choice([at for at, token in enumerate(tokens) if len(token.strip()) > 1] or [at])
            tokens[at] = random.choice([each for each in tokens + words if _kind(each) == _kind(tokens[at])])
        elif choice < 0.85:
            tokens[at] = random.choice(words)
        else:
            size = random.randint(1, 4)
            tokens[at : at + size] = tokens[at : at + size] * random.choice([0, 0, 2, 2, 70]) or [""]
    return "".join(tokens)


def _kind(token):
    return "word" if token[:1].isalpha() else token[:1]


def damaged_json(random, document):
    """A copy of `document` in which a value or two is extreme, missing, repeated or of the wrong type."""
    root = [copy.deepcopy(document)]
    for _ in range(random.choice([1, 1, 1, 2])):
        places = list(_places(root))
        holder, key = random.choice(places)
        value, choice = holder[key], random.random()
        if choice < 0.12 and holder is not root:
            del holder[key]
        elif choice < 0.2 and isinstance(value, list) and value:
            value.insert(random.randrange(len(value)), copy.deepcopy(random.choice(value)))
        elif choice < 0.65 and type(value) is int:
            holder[key] = other_integer(random, value)
        elif choice < 0.65:
            alike = [each[name] for each, name in places if _tag(each[name]) == _tag(value)]
            holder[key] = copy.deepcopy(random.choice(alike))
        else:
            holder[key] = copy.deepcopy(random.choice(_JSON_VALUES + INTEGERS[:4]))
    return root[0]


def _tag(value):
    return value.get("$") if isinstance(value, dict) else type(value)


def _places(holder):
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        yield holder, key
        if isinstance(value, dict | list):
            yield from _places(value)


def rewritten(path, content):
    """A new file under the old name, since an earlier case may still have the old one mapped."""
    path.unlink(missing_ok=True)
    path.write_bytes(content)
    return path
