"""Many gRPC streams that each send a large message, without a copy of it for each."""

import socket
import struct
from collections import Counter

import h2.connection
import h2.events


def open_streams(address, streams, token=None):
    """HTTP/2's state, and the socket. Nothing is read from it."""
    http2 = h2.connection.H2Connection()
    headers = [
        *((":method", "POST"), (":scheme", "http"), (":authority", address)),
        *((":path", "/pi0.v1.PolicyService/Infer"), ("authorization", f"Bearer {token}")),
    ]
    http2.initiate_connection()
    for stream in range(1, 2 * streams, 2):
        http2.send_headers(stream, headers)
    link = socket.create_connection(address.split(":"), 100)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    link.sendall(http2.data_to_send())
    return http2, link


def send_on_streams(address, message, streams, token=None, stop_at=None):
    """Count how they end: "answered", or with a status. With `stop_at`, they stall at that byte."""
    data = memoryview(struct.pack(">?I", False, len(message)) + message)[:stop_at]
    http2, link = open_streams(address, streams, token)
    sent, endings = dict.fromkeys(range(1, 2 * streams, 2), 0), Counter()
    with link:
        may_send = set(sent)
        while sent:
            for stream in may_send & sent.keys():
                while part := data[sent[stream] :][: _room(http2, stream)]:
                    http2.send_data(stream, part)
                    sent[stream] += len(part)
                    link.sendall(http2.data_to_send())
            link.sendall(http2.data_to_send())
            received = link.recv(2**20)
            assert received, "the server closed the connection"
            may_send = set()
            for event in http2.receive_data(received):
                if isinstance(event, h2.events.WindowUpdated):
                    may_send |= {event.stream_id} if event.stream_id else sent.keys()
                elif isinstance(event, h2.events.DataReceived):
                    http2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
                elif isinstance(event, h2.events.ResponseReceived):
                    endings[dict(event.headers).get(b"grpc-message", b"answered").decode()] += 1
                    del sent[event.stream_id]
    return endings


def _room(http2, stream):
    return min(http2.local_flow_control_window(stream), http2.max_outbound_frame_size)
