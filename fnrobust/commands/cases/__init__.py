"""What `evaluate`, `certify` and `compare` share: from keywords to a case, and on to a report.

`choices` has the keywords as typed values. `case` opens the model and the images, and builds the
measurements. `measure` gives those to the engine, and makes the report.
"""
