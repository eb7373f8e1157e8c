/*
 * Shows that a network namespace has never been used, so that it can serve another sandbox.
 *
 * A sandbox has no capability over its namespace, so it can change it only through sockets. Of the
 * kinds that it may open, Unix and netlink sockets leave nothing once they are closed. An internet
 * socket leaves counters, cached routes, and connections that linger.
 *
 * So the daemon lists the namespaces that are unused in a BPF map, by their cookies. A program on
 * the node's cgroup deletes a namespace's entry when an internet socket is made in it. Whatever
 * goes wrong, then, a namespace counts as used.
 *
 * The functions return a negative errno if they fail.
 */
#pragma once

#include <stdint.h>

/* Make the map, and return its descriptor. */
int unused_network_map(unsigned capacity);

/* Attach the program to a v2 cgroup. It stays for as long as the returned descriptor is open. */
int unused_network_watch(int map, int cgroup);

/* Put a namespace on the list, and store its cookie. */
int unused_network_add(int map, int namespace, uint64_t *cookie);

/* Return 1 if the namespace is still on the list, and no socket in it is still open. */
int unused_network_check(int map, int namespace, uint64_t cookie);

void unused_network_remove(int map, uint64_t cookie);
