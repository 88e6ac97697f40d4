"""Runs PTX on the CPU: `syntax` reads it, `assembler` makes a table of it, and `interpreter` executes the table."""
