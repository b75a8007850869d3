"""Tables and pictures, for terminals, notebooks and reports. All text stays text."""
