"""The little of the Hugging Face Hub's API that reading needs, for one repository, `org/model`."""

import json
import re
from urllib.parse import parse_qsl, unquote

from tests.support.file_server import FileServer
from tests.support.http_server import Request, Response

_API = "/api/models/org/model"


class HubServer(FileServer):
    def respond(self, request: Request) -> Response:
        path = unquote(request.path)
        if path.startswith("/org/model/resolve/main/"):
            request.target = request.path.removeprefix("/org/model/resolve/main")
            return super().respond(request)
        if path in (_API, f"{_API}/revision/main"):
            return _json({"id": "org/model"})
        if path == f"{_API}/paths-info/main":
            names = [value for name, value in parse_qsl(request.body.decode()) if name == "paths"]
            return self._described(self.directory / name for name in names)
        if match := re.fullmatch(f"{_API}/tree/main/?(.*)", path):
            folder = self.directory / match[1]
            if not folder.is_dir():
                return Response(404, b"{}", {"X-Error-Code": "EntryNotFound"})
            is_deep = request.query.get("recursive", "").lower() == "true"
            return self._described(folder.rglob("*") if is_deep else folder.iterdir())
        return Response(401, b"{}", {"X-Error-Code": "RepoNotFound"})

    def _described(self, paths):
        return _json(
            [
                {
                    "type": "directory" if path.is_dir() else "file",
                    "path": path.relative_to(self.directory).as_posix(),
                    "size": path.stat().st_size,
                    "oid": "0" * 40,
                }
                for path in paths
                if path.exists()
            ]
        )


def _json(value):
    return Response(200, json.dumps(value).encode(), {"Content-Type": "application/json"})
