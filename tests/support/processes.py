"""Run Python as a user would, away from the checkout."""

import os
import subprocess
import sys
import textwrap


def python(*arguments, cwd, code=0, **environment):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == code, done.stdout + done.stderr
    return done


def script(text, cwd, **options):
    return python("-c", textwrap.dedent(text), cwd=cwd, **options)
