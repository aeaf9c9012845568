"""The constants of <infiniband/verbs.h> that the backend uses, without their IBV_ prefix.

They are part of the library's binary interface and never change, unlike the pyverbs module that holds them.
"""

ACCESS_LOCAL_WRITE = 1
ACCESS_REMOTE_WRITE = 2
ACCESS_REMOTE_READ = 4

EVENT_CQ_ERR = 0
EVENT_DEVICE_FATAL = 8
EVENT_PORT_ERR = 10

GID_TYPE_IB = 0
GID_TYPE_ROCE_V1 = 1
GID_TYPE_ROCE_V2 = 2

PORT_ACTIVE = 4
QPF_GRH_REQUIRED = 1
QPS_RESET = 0
QPT_RC = 2
QPT_UD = 4
QP_STATE = 1
TRANSPORT_IB = 0
WC_WITH_IMM = 2

WR_RDMA_WRITE = 0
WR_SEND = 2
WR_SEND_WITH_IMM = 3
WR_RDMA_READ = 4
