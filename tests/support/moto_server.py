"""moto's S3, answering one request at a time. Run as a script, with a port.

moto checks a write's condition and stores the object in two steps, so on a busy machine two
creates or swaps of one key can both win. S3 does both at once, and so does this.
"""

import io
import logging
import sys
import threading

from moto.server import create_backend_app
from werkzeug.serving import run_simple
from werkzeug.wrappers import Request


def one_at_a_time(application):
    lock = threading.Lock()

    def serve(environ, start_response):
        # Read first, so that a stalled client holds up nobody else.
        environ["wsgi.input"] = io.BytesIO(Request(dict(environ)).get_data())
        with lock:
            return application(environ, start_response)

    return serve


if __name__ == "__main__":
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    run_simple(
        "127.0.0.1", int(sys.argv[1]), one_at_a_time(create_backend_app("s3")), threaded=True
    )
