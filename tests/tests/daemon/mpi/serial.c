/* A library that stands in for MPI, as those of serial solvers do, and a program that uses it. */
int MPI_Allreduce(const int *input, int *output, int count, int datatype, int op, int comm);

#ifdef STAND_IN
int MPI_Allreduce(const int *input, int *output, int count, int datatype, int op, int comm) {
    *output = *input + count + datatype + op + comm;
    return 0;
}
#else
int main(void) {
    int input = 1, output = 0;
    return MPI_Allreduce(&input, &output, 2, 4, 8, 16) || output != 31;
}
#endif
