"""Arrays that live off the devices, in host memory or in files."""
