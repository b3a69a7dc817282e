"""How an op runs on a CPU: its arithmetic, its tiles and its blocks."""

from kgen.schedule.cpu.words import describe

__all__ = ["describe"]
