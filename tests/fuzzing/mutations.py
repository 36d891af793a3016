"""Seeded damage to bytes, text, nested data, arrays and zips. `random` is a `random.Random`."""

import contextlib
import copy
import io
import json
import struct
import warnings
import zipfile

import numpy as np
import safetensors.numpy

TRIPWIRE = "rollwright_tripwire"
"""A module that can be imported, and that no file may get imported."""

_VAST = (2**31, 10**9, 10**12, 2**63, 10**30, 10**400)
_NUMBERS = (0, 1, -1, 2, 3, 7, 100, 0.5, -0.5, 1e-320, 1e38, 1e308, float("nan"), float("inf"))
_TEXTS = (
    *("", " ", "x", "1", "auto", "\0", "\ud800", "é" * 5000, "../x", "a.b", "lin_nan", "lin_1e999"),
    *("object", "float64", "int8", "U9", "Box", "Dict", "ppo", "sac", "chain", "replay", "sb3"),
    *("MlpLstmPolicy", "CnnPolicy", "Acrobot-v1", "gymnasium", "episodes", "reservoir"),
    *(f"{TRIPWIRE}:Env-v0", f"{TRIPWIRE}:make", f"{TRIPWIRE}.make", f"__import__('{TRIPWIRE}')"),
)
_OTHERS = (None, True, False, [], {}, [[]], [None], {"": None}, {"name": "x"}, [10**9] * 2)
_MARKS = ({"$code": "f"}, {"$table": "0"}, {"$float": "nan"}, {"$float": []}, {"array": "0"})
_SNIPPETS = (
    *",;|\t \n\r\"'#:-.[]{}&*!%@\0\x1a\xa0\ufeff\u2212٣",
    *("nan", "-inf", "1e999", "1e308", "-1e99", "e", "0x", "1,000", "#N/A", "sep=\n", 'sep="\n'),
    *("9" * 400, "9" * 200_000, "0x" + "f" * 5000, "[" * 5000, " -1" * 60, "a " * 20_000, "\n\n"),
    *("<<: *a\n", "&a ", "*a", "!!binary ", "!!set ", "!!timestamp ", "!!int ", "? ", "---\n"),
    *("2001-13-45", f"!!python/object/apply:{TRIPWIRE}.make []", f"!!python/module:{TRIPWIRE} "),
)


def of_bytes(data, random):
    """A few bytes changed, lost or repeated. Half are near the ends, where headers are."""
    data = bytearray(data)
    for _ in range(random.choice((1, 1, 2, 8))):
        near = random.randint(-min(len(data), 600), min(len(data), 200))
        at = random.choice((near, random.randint(0, len(data)))) % (len(data) + 1)
        length = random.choice((1, 2, 4, 64))
        match random.randrange(6):
            case 0 | 1:
                data[at : at + 1] = [byte ^ 1 << random.randrange(8) for byte in data[at : at + 1]]
            case 2:
                data[at : at + length] = random.choice((b"\0", b"\xff", b"\x7f")) * length
            case 3:
                data[at:at] = data[at : at + length]
            case 4:
                del data[at : at + length]
            case 5:
                del data[at:]
    return bytes(data)


def of_text(text, random):
    """As bytes: with something typed in, lines moved about, or bytes damaged."""
    for _ in range(random.choice((1, 1, 2, 4))):
        lines, at = text.splitlines(keepends=True) or [""], random.randint(0, len(text))
        line = random.randrange(len(lines))
        match random.randrange(5):
            case 0 | 1:
                text = text[:at] + random.choice(_SNIPPETS) + text[at + random.randrange(3) :]
            case 2:
                lines.insert(random.randrange(len(lines)), lines[line])
                text = "".join(lines)
            case 3:
                text = "".join(random.choice((lines[:line], lines[:line] + lines[line + 1 :])))
            case 4:
                text = text.replace(random.choice(",.\t :\n"), random.choice(_SNIPPETS[:12]))
    data = text.encode("utf-16" if random.random() < 0.03 else "utf-8")
    return of_bytes(data, random) if random.random() < 0.2 else data


def _places(value, spared):
    """Each container within, with each of its keys. Long lists count as short ones."""
    keys = value if isinstance(value, dict) else range(min(len(value), 4))
    for key in (key for key in keys if key not in spared):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from _places(value[key], spared)


def of_data(data, random, spared=()):
    """A copy with a value replaced, lost, repeated or buried; but none under a `spared` key."""
    data = copy.deepcopy(data)
    places = list(_places(data, spared))
    holder, key = random.choice(places)
    old = holder[key]
    match random.randrange(10):
        case 0:
            del holder[key]
        case 1 if isinstance(holder, list):
            holder += [copy.deepcopy(old)] * random.choice((1, 50))
        case 1:
            holder[random.choice(_TEXTS)] = old
        case 2:
            for _ in range(random.choice((1, 1, 40, 150))):
                holder[key] = [holder[key]]
        case 3:
            other, name = random.choice(places)
            holder[key] = copy.deepcopy(other[name])
        case 4 | 5 | 6 if isinstance(old, str):
            holder[key] = random.choice(_TEXTS)
        case 4 | 5 | 6:
            holder[key] = random.choice(random.choice((_NUMBERS, _VAST)))
        case _:
            pool = random.choice((_NUMBERS, _VAST, _TEXTS, _OTHERS, _MARKS))
            holder[key] = copy.deepcopy(random.choice(pool))
    return data


def of_arrays(arrays, random):
    """A copy with one array lost, renamed, or of another shape, type or value."""
    arrays = dict(sorted(arrays.items())) or {"x": np.zeros(1)}
    name = random.choice(list(arrays))
    array = np.array(arrays[name])
    with np.errstate(all="ignore"):
        match random.randrange(8):
            case 0:
                del arrays[name]
            case 1:
                arrays[random.choice((f"{name}x", f"{name}/x", "extras", "extras.x"))] = array
            case 2:
                arrays[name] = array.astype(random.choice(("?", "u1", "i4", "i8", "f2", "f8")))
            case 3:
                arrays[name] = random.choice(
                    (array[None], array[..., None], array.T, array.ravel())
                )
            case 4:
                rows = np.atleast_1d(array)
                arrays[name] = random.choice((rows[:0], rows[1:], np.concatenate([rows] * 3)))
            case 5:
                arrays[name] = np.zeros(random.choice(((), (0, 10**9), (10**9, 0))), array.dtype)
            case _:
                value = np.array(random.choice((0, -1, 2, 99, 2**31 - 1, np.nan, np.inf, 1e38)))
                at = random.randrange(array.size or 1)
                array.reshape(-1)[random.choice((slice(None), slice(at, at + 1)))] = value.astype(
                    array.dtype
                )
                arrays[name] = array
    return {name: np.asarray(array, order="C") for name, array in arrays.items()}


def of_json(content, random, spared=()):
    return json.dumps(of_data(json.loads(content), random, spared)).encode()


def of_safetensors(content, random):
    """Other arrays; or the same bytes under another header."""
    if random.random() < 0.8:
        return safetensors.numpy.save(of_arrays(safetensors.numpy.load(content), random))
    end = 8 + int.from_bytes(content[:8], "little")
    header = of_json(b'{"x": 0}' if end <= 16 else content[8:end], random)
    return len(header).to_bytes(8, "little") + header + content[end:]


def members_of(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(members, method=zipfile.ZIP_STORED):
    """Pairs of names and contents, as a zip whose checksums are right."""
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about a name that is there already
        for name, content in members:
            archive.writestr(zipfile.ZipInfo(name), content, method)
    return file.getvalue()


def of_zip(members, random):
    """A zip with a member lost, repeated, swapped, damaged within, or of a false size."""
    pairs, (name, other) = list(members.items()), random.choices(list(members), k=2)
    match random.randrange(6):
        case 0:
            return zipped(pair for pair in pairs if pair[0] != name)
        case 1:
            return zipped([*pairs, (random.choice((name, f"../{name}")), members[other])])
        case 2:
            return zipped((members | {name: members[other], other: members[name]}).items())
        case 3:
            return zipped((members | {name: of_bytes(members[name], random)}).items())
        case 4:
            return zipped(pairs, random.choice((zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2)))
    data = bytearray(zipped(pairs, zipfile.ZIP_DEFLATED))
    sizes = data.rindex(name.encode()) - 26  # in the central directory: packed, then unpacked
    with contextlib.suppress(struct.error):
        struct.pack_into(
            "<I", data, sizes + random.choice((0, 4)), random.choice((0, 9, 2**32 - 2))
        )
    return bytes(data)
