#pragma once

constexpr int GROUP_ROWS = 8;  // the columns of the tensor cores' second operand

// Up to eight rows that chose the same expert. A *choice* is row * chosen + rank, for a row's chosen experts by rank.
struct ExpertGroup {
    int expert;
    int count;  // 0 in a group that is not needed
    int rows[GROUP_ROWS];
    int choices[GROUP_ROWS];
};
