"""Measures the job's use of its host: CPU, memory, disk and network.

The entry point is `host_sampler.HostSampler`. At each tick, `membership` adds the job's new processes to a
`tree`, and `meter` builds one sample from that tree, the job's cgroups and its network namespaces.

A "bystander" is an ancestor of the job or one of ci-gpu's own processes. A "neighbour" is any other process
outside the job.
"""
