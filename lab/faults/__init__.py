"""Test plugins that inject faults into a real engine, where they are imported as `lab_faults`."""
