"""The target "reference"."""

from kgen.emitters.target import Family, Target

TARGET = Target[Family](name="reference", runs=("reference",), families=(), fuses=lambda op: True)
