"""Every use of Ray's private interfaces, so that an upgrade breaks in one known place.

A `needed_` module is one that we cannot do without. An `optional_` one only makes us faster or
clearer. Each lists what it rests on, and `kinds` says what follows when that is gone.

The modules here travel to executors, and none imports Ray when it is imported. The packages below
this one stay on the driver.
"""
