"""Files, records and databases that outlast a power cut; URLs; systemd units."""
