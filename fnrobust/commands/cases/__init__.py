"""What `evaluate` and `compare` share: from their keywords to a case, and from a case to a report.

`choices` has the keywords as typed values. `case` opens the model and the images, and builds the
measurements. `measure` gives those to the engine, and makes the report.
"""
