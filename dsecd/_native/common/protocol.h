/*
 * The frames on a sandbox's channel. docs/protocol.md gives each payload, and the daemon reads
 * these constants through cffi. Numbers are little-endian. Values are never reused or renumbered:
 * a daemon has to talk to the aether that an older release started.
 */
#pragma once

#include <stdint.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__,
               "frames are copied as they lie in memory");

#define AETHER_VERSION 1
#define AETHER_MAX_PAYLOAD (4 << 20)
#define AETHER_MAX_CHUNK (1 << 20)
#define AETHER_ID_SIZE 16
#define AETHER_MAX_RETAINED 1024

struct frame_header {
    uint32_t size; /* the size of the payload that follows */
    uint32_t type;
    uint8_t id[AETHER_ID_SIZE];
};

enum frame_type {
    /* The daemon sends these to aether. */
    FRAME_SETUP = 1,
    FRAME_RUN = 2,
    FRAME_FILE = 3,
    FRAME_WRITE = 4,
    FRAME_READ = 5,
    FRAME_KILL = 6,
    FRAME_RELEASE = 7,
    FRAME_WAIT = 8,
    FRAME_JOIN = 9,
    FRAME_CONTROL = 10,
    FRAME_LIST = 11,
    FRAME_SESSION = 12,
    FRAME_SESSION_EXEC = 13,
    FRAME_CONNECT = 14,
    FRAME_PAUSE = 15,
    FRAME_ACCEPT = 16,
    FRAME_ASK_PROCESSES = 17,
    FRAME_CREDIT = 18,
    FRAME_READ_BOTH = 19,
    /* aether sends these to the daemon. */
    FRAME_HELLO = 64,
    FRAME_READY = 65,
    FRAME_DONE = 66,
    FRAME_DATA = 67,
    FRAME_WROTE = 68,
    FRAME_REFUSED = 69,
    FRAME_ACCEPTED = 70,
    FRAME_LISTING = 71,
    FRAME_EVENT = 72,
    FRAME_PROCESSES_UNTIL = 73,
    FRAME_BOTH = 74,
    /* The launcher sends these, before anything runs in the sandbox. */
    FRAME_LAUNCHED = 128,
    FRAME_ACTION_FAILED = 129,
};

/*
 * An EVENT frame carries the number of a refused system call, or one of these. No system call has
 * such a number.
 */
enum event {
    EVENT_NO_SPACE = 0xFF01,  /* the node's disk was too short for a modest fallocate */
    EVENT_DISK_HOLD = 0xFF02, /* the node's disk ran low while no daemon was connected */
    EVENT_TIME_IS_UP = 0xFF03, /* a guest asks for a CREDIT before it enforces a timeout */
    /* Each of these was refused, although Docker allows it. */
    EVENT_DEVICE_FILE = 0xFF10,
    EVENT_RAW_SOCKET = 0xFF11,
    EVENT_TRANSPARENT_SOCKET = 0xFF12,
    EVENT_FILE_FLAG = 0xFF13,
};

enum op_flag {
    OP_INPUT = 1,        /* standard input is a pipe, not /dev/null */
    OP_MORE_INPUT = 2,   /* WRITE frames follow */
    OP_MERGE_STDERR = 4, /* both outputs share one pipe */
    OP_SHELL = 8,        /* the program is bash, or else sh; argv holds only its arguments */
    OP_LOSSLESS = 16,    /* no output is dropped: the command waits for it to be read */
    OP_RETAIN = 32,        /* the operation outlives its handles, until CONTROL_FORGET */
    OP_TERMINAL = 64,    /* the input and the output are a new terminal */
    OP_FOLLOW = 128,     /* a link at the path itself is followed */
    OP_INIT = 256,       /* when the command ends, all other processes are killed */
    OP_NEEDS_INIT = 512, /* the command is refused unless such a one is running */
};

enum control {
    CONTROL_NONE = 0,         /* does nothing; the answer shows that earlier frames were handled */
    CONTROL_FORGET = 1,
    CONTROL_SIGNAL = 2,       /* the argument is the signal's number */
    CONTROL_SIGNAL_GROUP = 3,
    CONTROL_RESIZE = 4,       /* the argument is rows << 16 | columns */
    CONTROL_INTERRUPT = 5,
    CONTROL_HANG_UP = 6,
};

enum file_action {
    FILE_READ = 1,
    FILE_WRITE = 2,
    FILE_STAT = 3,
    FILE_LIST = 4,
    FILE_REMOVE = 5,
    FILE_PACK = 6,
    FILE_UNPACK = 7,
};

/* Why an operation did not run to its end. */
enum failure {
    FAILURE_NONE = 0,
    FAILURE_PLATFORM = 1, /* aether was refused something that it needs */
    FAILURE_USER = 2,     /* no such user or group */
    FAILURE_FILE = 3,     /* the errno is the caller's answer */
    FAILURE_SPECIAL_FILE = 4,
    FAILURE_UNKNOWN_OP = 5,
    FAILURE_BAD_FRAME = 6,
    FAILURE_SESSION_ENDED = 7,
    FAILURE_TOO_MANY = 8, /* AETHER_MAX_RETAINED operations are retained already */
    FAILURE_FORGOTTEN = 9, /* it ran before, and its result never reached the client */
};

enum ending {
    ENDED_BY_ITSELF = 0,
    ENDED_BY_TIMEOUT = 1,
    ENDED_BY_KILL = 2,
};
