"""Events: when a region's label has changed, the log of that, and the ways out of the device."""
