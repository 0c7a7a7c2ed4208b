"""Backends whose `from_url` takes two paths for one."""

import posixpath
import re
import unicodedata
from urllib.parse import unquote, urlparse

from tests.conformance.bases import Files, Named
from tests.conformance.broken import fails

_KEY_OF_PATH = {
    "IgnoresThePath": lambda path: "",
    "TakesTheLastSegment": posixpath.basename,
    "TakesTheLastTwoSegments": lambda path: "/".join(path.split("/")[-2:]),
    "DropsTheLastSegment": posixpath.dirname,
    "LowersThePath": str.lower,
    "DecodesThePath": unquote,
    "TakesPlusForSpace": lambda path: path.replace("+", " "),
    "CutsAtAFragment": lambda path: path.partition("#")[0],
    "ParsesThePathAgain": lambda path: urlparse(path.replace("#", "%23")).path,
    "FlattensSlashes": lambda path: path.replace("/", "_"),
    "UsesColonsForSlashes": lambda path: path.replace("/", ":"),
    "TakesBackslashesForSlashes": lambda path: path.replace("\\", "/"),
    "MakesATableName": lambda path: re.sub(r"[^\w/]", "_", path),
    "StripsThePath": str.strip,
    "DropsTheExtension": lambda path: posixpath.splitext(path)[0],
    "NormalisesThePath": lambda path: unicodedata.normalize("NFC", path),
    "DropsWhatIsNotAscii": lambda path: path.encode("ascii", "ignore").decode(),
    "ParsesSteps": lambda path: re.sub(r"/0+(\d+)$", r"/\1", path),
    "TruncatesThePath": lambda path: path[:255].rstrip("/"),
    "TruncatesALongPath": lambda path: path[:512].rstrip("/"),
    "TruncatesSegments": lambda path: "/".join(name[:128] for name in path.split("/")),
}
for _name, _key_of in _KEY_OF_PATH.items():
    _backend = type(_name, (Named,), {"key_of": staticmethod(_key_of)})
    fails("url.distinct_paths", "open one place")(_backend)


@fails("url.below", "gave no object")
class AddsASuffixBelowItsRoot(Files):
    @classmethod
    def from_url(cls, url):
        location = super().from_url(url)
        return location if url.path.endswith(".db") else location / "data"
