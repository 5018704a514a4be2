"""The client that users attach: `Cache`, and the functions that make one."""
