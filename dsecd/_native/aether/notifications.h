/*
 * Handles the system calls that the seccomp filter hands over as user notifications. Some are
 * refused and recorded, some go ahead once aether has approved them, and some aether answers
 * itself.
 *
 * A caller's memory and descriptors can change after aether has looked at them. So a call is let
 * through only on the strength of its registers. Otherwise aether makes the call itself, with its
 * own copy of the arguments.
 */
#pragma once

/* Start to watch the filter's listener, which may be -1. */
int notifications_init(int listener);

/* Handle a call if one is waiting, without the event loop. */
void notifications_serve(void);
