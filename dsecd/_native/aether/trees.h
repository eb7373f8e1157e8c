/* The file calls that send and receive a file or a whole tree, as a stream of entries. */
#pragma once

#include "worker.h"

/* Send a tree. The job's argument is the most bytes that its files may hold together. */
job_function tree_pack;

job_function tree_unpack;
