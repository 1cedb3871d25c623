import json

from support.processes import python


def verdicts(*arguments, cwd, **options):
    """Each patch's verdict from `python -m compat doctor`."""
    report = json.loads(python("-m", "compat", "doctor", "--json", *arguments, cwd=cwd, **options).stdout)
    return {name: finding["verdict"] for name, finding in report["patches"].items()}
