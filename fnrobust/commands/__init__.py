"""The commands as functions. `fnrobust` itself offers them, once they are first asked for."""
