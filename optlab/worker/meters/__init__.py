"""The clock, the memory meters and the device."""
