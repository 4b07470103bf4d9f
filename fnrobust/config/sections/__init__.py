"""The options of a configuration: a module for each section, and a class for each part.

A part, such as the attack `pgd` or the optimiser `sgd`, is a class whose fields are its options
and whose `build` makes it. To add one, write its class and list it at the end of its module.
"""
