"""A device's state folder: its enrolment, its installed model and its buffer."""

from edgecdl_runtime.device.run import Device

__all__ = ["Device"]
