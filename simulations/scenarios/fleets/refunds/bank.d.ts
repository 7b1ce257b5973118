declare const bank: { refund(input: { order: unknown }): Promise<{ receipt: string }> };
