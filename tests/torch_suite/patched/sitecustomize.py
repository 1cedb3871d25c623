"""Turns the patches on in each process that torch's tests start, their ranks included."""

import compat

compat.apply_all()
