"""The row format, and the folder that holds rows."""
