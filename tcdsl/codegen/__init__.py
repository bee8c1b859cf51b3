"""Loop IR to text. Printers only: every decision was made by the schedule."""
