"""The Python API: checks a call's arguments and joins the engine to the devices."""
