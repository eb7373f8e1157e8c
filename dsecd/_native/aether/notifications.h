/*
 * Takes the system calls that the filter hands over, by seccomp's user notification. Some are
 * refused and recorded, some go ahead once aether has had its say, and some aether answers itself.
 *
 * A caller's memory and descriptors can change after aether has looked at them. So a call is let
 * through only for what is in its registers, and otherwise aether makes the call with its own copy.
 */
#pragma once

/* Takes the filter's listener, or -1. */
int notifications_init(int listener);

/* Handles a call if one is waiting, without the event loop. */
void notifications_serve(void);
